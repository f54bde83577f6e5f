"""The git tree in which patches are edited: checkout, export and import."""
