"""One module for each family of commands. `main` loads a module when it is needed."""
