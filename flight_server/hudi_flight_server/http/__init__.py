"""The ports beside Flight's, for operators: metrics and health. Read `monitor.py` first."""
