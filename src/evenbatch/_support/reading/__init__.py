"""Read users' files. `text`, `records` and its formats `csv` and `columnar` serve all readers. `sizes/` reads sizes."""
