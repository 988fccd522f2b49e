"""What Lightning and Keras on torch share. Uses of torch's private names live here."""
