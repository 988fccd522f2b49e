"""What the machine has. Nothing here imports a framework."""
