"""The step-size rules, each of which chooses the η of x ← x − η·d."""
