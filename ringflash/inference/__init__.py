"""Running a trained model from the command line. Nothing here is public."""
