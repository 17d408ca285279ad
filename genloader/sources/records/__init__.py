"""Sources whose files each hold many records: lines, Parquet rows and tar members."""
