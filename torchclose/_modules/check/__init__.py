"""Measures each call of the port under a Plan, and draws the blame from the measurements."""
