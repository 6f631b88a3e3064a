"""Plans, from their proposal to their end."""
