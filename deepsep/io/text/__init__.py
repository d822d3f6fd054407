"""Text tables: numbers (`cells`), numeric columns and ECSV (`tables`), and CSV (`delimited`)."""
