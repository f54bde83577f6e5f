"""What a build makes: the wheel and the image."""
