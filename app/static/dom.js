// Small DOM helpers. Text is only ever inserted as text nodes, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Leaves unchanged text alone, so a selection survives and a screen reader does not repeat it. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const cssPercent = (fraction) => `${100 * fraction}%`;

/** Wraps a drawing function so that it runs only when an argument has changed. */
export function whenChanged(draw) {
  let previous;
  return (...inputs) => {
    if (previous?.every((input, position) => input === inputs[position])) return;
    previous = inputs;
    draw(...inputs);
  };
}
