"""Read users' files. `text`, `records` and its formats `csv` and `parquet` serve all readers. `sizes/` reads sizes."""
