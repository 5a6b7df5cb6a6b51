"""`ringflash doctor`: what is installed, what will run, and whether it is right."""
