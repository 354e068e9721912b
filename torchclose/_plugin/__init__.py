"""What the pytest flags switch on."""
