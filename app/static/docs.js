// Starts Swagger UI at /docs.

const description = await (await fetch("openapi.json")).json();

SwaggerUIBundle({
  dom_id: "#swagger-ui",
  // Send requests relative to this page, so that they work under any proxy prefix.
  spec: { ...description, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
  deepLinking: true,
  validatorUrl: null, // the validator badge would load from another host
});
