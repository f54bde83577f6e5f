"""The warp-specialised decode kernel, for many query rows on Hopper."""
