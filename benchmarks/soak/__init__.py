"""A job that meets kills, signals, outages, bad samples and a damaged checkpoint at random."""
