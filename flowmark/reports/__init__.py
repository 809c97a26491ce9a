"""Results for people: sentences, pages and contact sheets."""
