import json

from flowmark.training.recipe import load_recipe


def write_recipe(path, **settings):
    """`smoke` with these settings in every stage, and with LPIPS and the discriminator at work."""
    recipe = load_recipe("smoke").to_dict() | {"name": path.stem}
    recipe["objective"]["costly_every"] = 2
    for stage in recipe["stages"]:
        stage.update(settings)
    path.write_text(json.dumps(recipe))
    return path
