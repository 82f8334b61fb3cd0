// The searchable list of the model's classes.

import { byId, element, setText, whenChanged } from "./dom.js";
import { describeClasses } from "./verdict.js";

const SEARCHABLE_ABOVE = 20;
const MAX_LISTED = 1000;

export const showClasses = whenChanged((model) => {
  const count = model.labels.length;
  const isLong = count > SEARCHABLE_ABOVE;
  const known = isLong ? count.toLocaleString("en") : `only these ${count}`;
  setText("classes-title", `“${model.name}” knows ${known} classes`);
  setText("welcome-classes", describeClasses(model.labels));
  const search = byId("class-search");
  search.hidden = !isLong;
  search.value = "";
  search.oninput = () => list(model.labels, search.value.trim());
  byId("classes").tabIndex = isLong ? 0 : -1; // a long list scrolls, so it needs keyboard focus
  list(model.labels, "");
});

function list(labels, query) {
  const matches = labels.filter((label) => label.toLowerCase().includes(query.toLowerCase()));
  byId("classes").replaceChildren(...matches.slice(0, MAX_LISTED).map((label) => element("li", "", label)));
  byId("classes").scrollTop = 0;
  setText("classes-note", noteOn(matches.length, query));
}

function noteOn(count, query) {
  if (count > MAX_LISTED) return `The first ${MAX_LISTED.toLocaleString("en")} are listed. Search for the rest.`;
  if (query) return count === 0 ? `It knows nothing called “${query}”.` : `${count} found.`;
  return "Anything else is ranked against these too, and can pass for one.";
}
