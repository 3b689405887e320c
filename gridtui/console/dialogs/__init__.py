"""Modal screens: confirmations, login prompts, the file picker, the command palette and help."""
