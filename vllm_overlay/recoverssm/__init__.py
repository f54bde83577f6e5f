"""RecoverSSM for Qwen's GDN layers and Qwen4Exp's PLE short conv.

Verify reads a request's one recurrent state and records what each token would change. After
sampling, a commit applies the accepted tokens. `ops` needs only torch and triton; the modules
beside it are the glue to vLLM.
"""
