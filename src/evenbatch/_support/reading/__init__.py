"""Read users' files.

`text` opens a file, `formats` tells what it holds, `headers` finds a table's header, and `folders` lists a folder.
`records` gives the rows of any format, through `csv` and `columnar`. `kaldi` and `lhotse` parse those toolkits' files.
`sizes/` reads sizes on top of these.
"""
