"""Reading and writing files, whatever they hold. Imports no torch."""
