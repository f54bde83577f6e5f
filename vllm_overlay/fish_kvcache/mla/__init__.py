"""FISH_KVCACHE on dense multi-head latent attention (MLA). `ops` needs only torch and triton."""
