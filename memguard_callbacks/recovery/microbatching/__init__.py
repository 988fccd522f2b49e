"""The remedy of running a step once for each microbatch of its batch."""
