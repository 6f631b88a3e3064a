"""What the commands that make and steer plans share."""
