"""The Mamba2 mixer of Nemotron-H, Granite 4 and Falcon-H1: a conv state and an SSM state."""
