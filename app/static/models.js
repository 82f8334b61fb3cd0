// The server's models, and the selected one.

import { listModels } from "./api.js";
import { byId } from "./dom.js";

let models = [];

export const currentModel = () => models[byId("model").selectedIndex];

/** Returns true if the models have changed since the last call, as after a rollout. */
export async function loadModels() {
  const listed = await listModels();
  if (identity(listed) === identity(models)) return false;
  const [wasLoaded, chosen] = [models.length > 0, byId("model").value];
  models = listed;
  byId("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
  byId("model-choice").hidden = models.length === 1;
  return wasLoaded;
}

/** Ignores device and precision, which may differ between the replicas of one server. */
const identity = (listed) => JSON.stringify(listed.map(({ device, precision, ...rest }) => rest));
