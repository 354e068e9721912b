"""All that calls a user's code: on copies, watched, in more precision or with noise."""
