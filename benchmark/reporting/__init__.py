"""Behind report.py: pooling runs, statistics, tables and figures."""
