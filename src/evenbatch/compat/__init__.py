"""Other projects' names over evenbatch's code. These modules only translate."""
