"""Qwen's Gated DeltaNet layer: a conv state and an SSM state."""
