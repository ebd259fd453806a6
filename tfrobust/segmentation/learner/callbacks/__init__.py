"""The callbacks of a job: its clock, its learning rate, its best model and its records."""
