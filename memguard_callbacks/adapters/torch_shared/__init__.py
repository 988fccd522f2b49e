"""What the adapters of all torch trainers share, apart from the steps themselves."""
