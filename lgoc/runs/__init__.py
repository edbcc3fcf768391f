"""What people read and write around a run: log files, tables, figures and TensorBoard."""
