"""The patch series: one patch, the listing, and applying them."""
