"""Where tf-keras differs from Keras 3. The rest of its adapter is in `memguard_callbacks.keras`."""
