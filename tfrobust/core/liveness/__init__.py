"""What a process tells its supervisor: that it is alive, and which files it is reading."""
