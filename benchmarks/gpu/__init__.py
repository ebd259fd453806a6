"""`make bench-gpu`: what the guards and the input cost on an accelerator."""
