"""The name check. It reads source with griffe and ast, and imports nothing that it reads."""
