"""RecoverSSM for recurrent layers. Each kind of layer has a folder, and implements `protocol.py`.

Verify reads a request's one recurrent state and records what each token would change. After
sampling, a commit applies the accepted tokens.
"""
