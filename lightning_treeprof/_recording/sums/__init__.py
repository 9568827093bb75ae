"""Where finished steps are added up."""
