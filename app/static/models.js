// The models that the server has, and the one that is chosen.

import { listModels } from "./api.js";
import { byId } from "./dom.js";

let models = [];

export const currentModel = () => models[byId("model").selectedIndex];

/** True if they are other models than before, as after a restart. */
export async function loadModels() {
  const listed = await listModels();
  if (identity(listed) === identity(models)) return false;
  const [wasLoaded, chosen] = [models.length > 0, byId("model").value];
  models = listed;
  byId("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
  byId("model-choice").hidden = models.length === 1;
  return wasLoaded;
}

/** The replicas of one server may differ in device and precision. */
const identity = (listed) => JSON.stringify(listed.map(({ device, precision, ...rest }) => rest));
