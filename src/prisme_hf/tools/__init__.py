"""What is done with a finished model: answer, evaluate, trace and time it."""
