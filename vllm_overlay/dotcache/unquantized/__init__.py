"""The layers that stay exact beside DotCache's: which they are, and the size of their pages."""
