"""The output tables: schemas, file layout, reader and writer."""
