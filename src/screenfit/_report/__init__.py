"""Shows plain arrays as tables and plots."""
