import pytest
import yaml

from tests.pipelines.commands import CHECKOUT
from tests.pipelines.processes import free_port
from tests.service.clients import wait_for


@pytest.mark.slow
def test_the_config_deploys_nothing_on_another_address_without_a_token(joined):
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

    config = yaml.safe_load((CHECKOUT / "infra/serve.yaml").read_text())
    # The service does not take this spelling for loopback, although it opens nothing else.
    config["http_options"] = {"host": "127.1", "port": free_port()}
    config["applications"][0]["args"] = {"workers": 1}
    client = ServeSubmissionClient(joined.variables["RAY_API_SERVER_ADDRESS"])

    def messages():
        application = client.get_serve_details()["applications"]["flowmark"]
        return [application["message"], *(each["message"] for each in application["deployments"].values())]

    try:
        client.deploy_applications(config)
        wait_for(lambda: "needs a token" in str(messages()), pause=0.5)
    finally:
        client.delete_applications()
