"""How a call gets to the compiled library, and is observed and checked. It knows no operator."""
