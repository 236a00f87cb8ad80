"""What a user does, a module for each verb: fit, calibrate, predict, evaluate, trace, export."""
