"""What several features share. Every build has it, and it imports no feature."""
