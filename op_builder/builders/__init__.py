"""What authors write against."""
