"""The reader for price tables in CSV files, workbooks, Parquet files and DataFrames.

`grid` loads the cells, within `limits`. `layout` and `columns` detect the delimiter, the header and each
column's meaning. `dates` and `cells` parse the values. `table` combines these steps and validates the result.
"""
